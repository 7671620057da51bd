// A C interface to Composable Kernel's instances, on raw addresses and a stream. Each part is a library of its own,
// built with -DPART_conv or -DPART_norm. Tensors are dense and channels-last.

#include <ck/ck.hpp>

#include <ck/tensor_operation/gpu/element/element_wise_operation.hpp>
#ifdef PART_conv
#include <ck/library/tensor_operation_instance/gpu/grouped_convolution_forward.hpp>
#else
#include <ck/tensor_operation/gpu/device/impl/device_normalization_fwd_impl.hpp>
#include <ck/tensor_operation/gpu/device/impl/device_normalization_fwd_splitk_impl.hpp>
#endif

#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

// binding.py declares the same fields.
struct Problem {
    int32_t dtype;  // 0: fp16, 1: bf16, 2: fp32
    int32_t dims;   // spatial ones: 2 or 3. The arrays below use their first `dims` places
    int32_t batch, groups, channels, filters;  // the last two for each group
    int32_t input[3], window[3], output[3], stride[3], dilation[3], padding[3];
    double eps;
};

namespace {

namespace device = ck::tensor_operation::device;
using Pass = ck::tensor_operation::element_wise::PassThrough;
using ck::index_t;

struct Addresses {
    const void *input, *weight, *bias;
    void* output;
};

#ifdef PART_conv

namespace layout = ck::tensor_layout::convolution;

template <typename T, int Dims>
struct Family {
    template <typename Two, typename Three>
    using ByDims = std::conditional_t<Dims == 2, Two, Three>;
    using Op = device::DeviceGroupedConvFwdMultipleABD<
        Dims, ByDims<layout::NHWGC, layout::NDHWGC>, ByDims<layout::GKYXC, layout::GKZYXC>, ck::Tuple<>,
        ByDims<layout::NHWGK, layout::NDHWGK>, T, T, ck::Tuple<>, T, Pass, Pass, Pass>;
    using Spatial = std::array<index_t, Dims>;
    using Full = std::array<index_t, Dims + 3>;

    static auto make() { return device::instance::DeviceOperationInstanceFactory<Op>::GetInstances(); }

    // CK lists a tensor's dimensions as group, outer, channel and then the spatial ones, whatever its layout.
    struct Tensor {
        Full lengths, strides;

        Tensor(index_t groups, index_t outer, index_t channels, const int32_t* size, bool is_weight)
            : lengths{groups, outer, channels} {
            index_t step = is_weight ? channels : groups * channels;
            for (int dim = Dims - 1; dim >= 0; --dim) {
                lengths[3 + dim] = size[dim];
                strides[3 + dim] = step;
                step *= size[dim];
            }
            strides[0] = is_weight ? outer * step : channels;
            strides[1] = step;
            strides[2] = 1;
        }
    };

    static Spatial spatial(const int32_t* values) {
        Spatial found;
        std::copy_n(values, Dims, found.begin());
        return found;
    }

    static auto argument(Op& op, const Problem& p, const Addresses& at) {
        const Tensor in(p.groups, p.batch, p.channels, p.input, false);
        const Tensor weight(p.groups, p.filters, p.channels, p.window, true);
        const Tensor out(p.groups, p.batch, p.filters, p.output, false);
        const std::array<Full, 0> none{};
        return op.MakeArgumentPointer(
            at.input, at.weight, {}, at.output, in.lengths, in.strides, weight.lengths, weight.strides, none, none,
            out.lengths, out.strides, spatial(p.stride), spatial(p.dilation), spatial(p.padding), spatial(p.padding),
            Pass{}, Pass{}, Pass{});
    }
};

#else

// Packages of CK often lack its library of norms, and that has no bf16. These come from its headers.
template <typename T, int>
struct Family {
    using Op = device::DeviceNormalizationFwd<T, T, T, T, float, Pass, 5, 3>;

    // A block of 256 threads takes one group, or with split K a part of one. Each thread takes 8 elements a step.
    template <index_t V>
    static void add(std::vector<std::unique_ptr<Op>>& ops) {
        using Whole = device::DeviceNormalizationFwdImpl<T, T, T, float, T, float, Pass, 5, 3,
                                                         256, 1, 256, 1, 8, 1, V, 1, V, 1, V, V, 1>;
        using Split = device::DeviceNormalizationFwdSplitKImpl<T, T, T, float, T, float, Pass, 5, 3,
                                                               256, 1, 256, 1, 8, 1, V, 1, V, 1, V, V, 1>;
        ops.push_back(std::make_unique<Whole>());
        ops.push_back(std::make_unique<Split>());
    }

    static auto make() {
        std::vector<std::unique_ptr<Op>> ops;
        add<1>(ops);  // the elements in a vector, which must divide the channels of a group
        add<4>(ops);
        add<sizeof(T) == 2 ? 8 : 2>(ops);
        return ops;
    }

    // As [batch, 1, pixels, group, channel], reduced over all but the batch and the group.
    static auto argument(Op& op, const Problem& p, const Addresses& at) {
        const index_t pixels = p.input[0], pixel = p.groups * p.channels, image = pixels * pixel;
        const std::vector<index_t> strides{image, image, pixel, p.channels, 1}, by_channel{0, 0, 0, p.channels, 1};
        const std::vector<index_t> by_group{p.groups, 1};
        return op.MakeArgumentPointer(
            {p.batch, 1, pixels, p.groups, p.channels}, strides, by_channel, by_channel, strides, by_group, by_group,
            {1, 2, 4}, p.eps, at.input, at.weight, at.bias, at.output, nullptr, nullptr, Pass{});
    }
};

#endif

template <typename F>
auto& instances() {
    static const auto ops = F::make();
    return ops;
}

template <int Dims, typename Action>
int64_t by_dtype(const Problem& p, Action action) {
    if (p.dtype == 0) return action(Family<ck::half_t, Dims>{});
    return p.dtype == 1 ? action(Family<ck::bhalf_t, Dims>{}) : action(Family<float, Dims>{});
}

thread_local std::string text;

// No exception may cross into Python: it becomes -1, with its message in `text`.
template <typename Action>
int64_t with_family(const Problem& p, Action action) {
    try {
#ifdef PART_conv
        if (p.dims == 3) return by_dtype<3>(p, action);
#endif
        return by_dtype<2>(p, action);
    } catch (const std::exception& error) {
        text = error.what();
    } catch (...) {
        text = "an unknown exception";
    }
    return -1;
}

}  // namespace

extern "C" {

// The last name or error on this thread.
const char* amdtune_ck_text() { return text.c_str(); }

int64_t amdtune_ck_count(const Problem* p) {
    return with_family(*p, []<typename F>(F) -> int64_t { return instances<F>().size(); });
}

// Two lines: CK's name for the instance, which omits some parameters, and its C++ type, which has them all.
int64_t amdtune_ck_name(const Problem* p, int32_t index) {
    return with_family(*p, [&]<typename F>(F) -> int64_t {
        const auto& op = instances<F>().at(index);
        text = op->GetTypeString() + "\n" + op->GetTypeIdName();
        return 0;
    });
}

// The bytes of workspace that the instance needs, if CK's own check accepts the problem. It launches nothing.
int64_t amdtune_ck_workspace(const Problem* p, int32_t index) {
    return with_family(*p, [&]<typename F>(F) -> int64_t {
        auto& op = *instances<F>().at(index);
        const auto argument = F::argument(op, *p, {});
        op.SetWorkSpacePointer(argument.get(), reinterpret_cast<void*>(256));  // some checks want one to be set
        return op.IsSupportedArgument(argument.get()) ? op.GetWorkSpaceSize(argument.get()) : -1;
    });
}

int64_t amdtune_ck_run(const Problem* p, int32_t index, const void* input, const void* weight, const void* bias,
                       void* output, void* workspace, hipStream_t stream) {
    return with_family(*p, [&]<typename F>(F) -> int64_t {
        auto& op = *instances<F>().at(index);
        const auto argument = F::argument(op, *p, {input, weight, bias, output});
        const StreamConfig untimed{stream, false};
        op.SetWorkSpacePointer(argument.get(), workspace, untimed);
        op.MakeInvokerPointer()->Run(argument.get(), untimed);
        return 0;
    });
}
}
