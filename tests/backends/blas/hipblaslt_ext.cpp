// The shape of two C++ functions of hipBLASLt's: all that their names in a library depend on.
typedef enum {} hipblasStatus_t;
typedef struct {} hipblasLtMatmulDescOpaque_t;
typedef struct {} hipblasLtMatrixLayoutOpaque_t;
typedef struct _hipblasLtMatmulAlgo_t {} Algo;
typedef hipblasLtMatrixLayoutOpaque_t* Layout;

namespace hipblaslt_ext {
int getIndexFromAlgo(Algo&);
hipblasStatus_t matmulIsAlgoSupported(void*, hipblasLtMatmulDescOpaque_t*, const void*, Layout, Layout, const void*,
                                      Layout, Layout, Algo&, decltype(sizeof 0)&);
}

void* used[] = {(void*)hipblaslt_ext::getIndexFromAlgo, (void*)hipblaslt_ext::matmulIsAlgoSupported};
