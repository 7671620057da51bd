"""C++ assertions that a binding's constants, structs and signatures are those of a real header."""

import ctypes

PRELUDE = """
#include <cstddef>
#include <type_traits>
// How a C call passes a value: 0 for a pointer or a reference, or else the bytes of an integer or enum.
template <class T> constexpr int passed_as() {
    if constexpr (std::is_pointer_v<T> || std::is_reference_v<T>) return 0;
    else return std::is_integral_v<T> || std::is_enum_v<T> ? sizeof(T) : -1;
}
template <int... Kinds> struct Parameters {};
template <class R, class... A> Parameters<passed_as<R>(), passed_as<A>()...> signature_of(R (*)(A...));
"""
_DTYPES = {
    "float32": "32F",
    "float16": "16F",
    "bfloat16": "16BF",
    "float8_e4m3fn": "8F_E4M3",
    "float8_e5m2": "8F_E5M2",
    "float8_e4m3fnuz": "8F_E4M3_FNUZ",
    "float8_e5m2fnuz": "8F_E5M2_FNUZ",
}


def constants(values):
    return [f"static_assert({name} == {value});" for name, value in values.items()]


def struct(name, structure):
    lines = [f"static_assert(sizeof({name}) == {ctypes.sizeof(structure)});"]
    for field, _ in structure._fields_:
        place = getattr(structure, field)
        lines += [
            f"static_assert(offsetof({name}, {field}) == {place.offset} && sizeof({name}::{field}) == {place.size});"
        ]
    return lines


def function(name, parameters):
    """One that returns a status or an int."""
    kinds = ", ".join(
        str(0 if kind is ctypes.c_void_p else ctypes.sizeof(kind)) for kind in (ctypes.c_int, *parameters)
    )
    return [f"static_assert(std::is_same_v<decltype(signature_of(&{name})), Parameters<{kinds}>>);"]


def lt_api(api, runtime, without=()):
    """`runtime` is HIP or CUDA, as in the names of the types."""
    blas = api.prefix.removesuffix("Lt").upper()
    named = {f"{blas}LT_{name}": value for name, value in api.constants.items() if name not in without}
    named |= {f"{runtime}_R_{_DTYPES[name]}": value for name, value in api.dtypes.items()}
    named |= dict(zip([f"{blas}_OP_N", f"{blas}_OP_T"], api.operations, strict=True))
    named |= dict(zip([f"{blas}_COMPUTE_32F", f"{blas}_COMPUTE_32F_FAST_TF32"], api.compute_types, strict=True))
    lines = constants(named) + struct(f"{api.prefix}MatmulAlgo_t", api.Algo)
    lines += struct(f"{api.prefix}MatmulHeuristicResult_t", api.Result)
    return lines + [line for name, kinds in api.functions.items() for line in function(api.prefix + name, kinds)]


def write(path, header, lines):
    path.write_text("\n".join([f"#include <{header}>", PRELUDE, *lines]))
    return path
