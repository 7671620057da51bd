// Exits with 0 if the binding describes channels-last tensors as CK's own helpers for its examples do.

#define PART_conv
#include "binding.cpp"

#include <ck/library/utility/convolution_host_tensor_descriptor_helper.hpp>

template <typename Ours, typename Theirs>
bool same(const Ours& ours, const Theirs& theirs) {
    return std::ranges::equal(ours.lengths, theirs.GetLengths()) &&
           std::ranges::equal(ours.strides, theirs.GetStrides());
}

template <int Dims, typename In, typename Weight, typename Out>
bool agrees() {
    using namespace ck::utils::conv;
    using Tensor = typename Family<float, Dims>::Tensor;
    const int32_t groups = 2, batch = 3, filters = 5, channels = 7;
    const int32_t window[] = {2, 3, 4}, input[] = {11, 13, 17}, output[] = {10, 11, 14};
    const auto list = [](const int32_t* values) { return std::vector<index_t>(values, values + Dims); };
    const std::vector<index_t> ones(Dims, 1), zeros(Dims, 0);
    const ConvParam conv(Dims, groups, batch, filters, channels, list(window), list(input), ones, ones, zeros, zeros);
    const auto in = make_input_host_tensor_descriptor_g_n_c_wis_packed<In>(conv);
    const auto weight = make_weight_host_tensor_descriptor_g_k_c_xs_packed<Weight>(conv);
    const auto out = make_output_host_tensor_descriptor_g_n_k_wos_packed<Out>(conv);
    return same(Tensor(groups, batch, channels, input, false), in) &&
           same(Tensor(groups, filters, channels, window, true), weight) &&
           same(Tensor(groups, batch, filters, output, false), out);
}

int main() {
    return !(agrees<2, layout::NHWGC, layout::GKYXC, layout::NHWGK>() &&
             agrees<3, layout::NDHWGC, layout::GKZYXC, layout::NDHWGK>());
}
