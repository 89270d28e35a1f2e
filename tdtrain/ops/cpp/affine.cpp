// One linear map, with a layer norm or a GELU before it and a residual sum after it.
#include "affine.h"

extern "C" void affine(Index threads, Index n, Index n_in, Index n_out, double eps, Index gelu, float *x,
                       float *weight, float *bias, float *gain, float *shift, float *residual, float *y) {
    Layer layer{{weight, bias, gain, shift}, n_in, n_out, float(eps), bool(gelu), 0};
    layer.transposed();
    const Index tiles = pieces(n, TILE);
    in_parts(parts_for(threads, tiles, n * n_in * n_out), tiles, [&](Index part, Index begin, Index end) {
        Pass pass{layer, part};
        for_tiles(begin, end, n, [&](Index first, Index rows) {
            pass.take({x + first * n_in, n_in}, rows).forward({y + first * n_out, n_out});
            if (residual) add(y + first * n_out, residual + first * n_out, rows * n_out);
        });
    });
}

extern "C" void affine_backward(Index threads, Index n, Index n_in, Index n_out, double eps, Index gelu, float *x,
                                float *weight, float *bias, float *gain, float *shift, float *d_y, float *d_x,
                                float *d_weight, float *d_bias, float *d_gain, float *d_shift) {
    const Index tiles = pieces(n, TILE), parts = parts_for(threads, tiles, n * n_in * n_out);
    const Layer layer{{weight, bias, gain, shift}, n_in, n_out, float(eps), bool(gelu), parts};
    in_parts(parts, tiles, [&](Index part, Index begin, Index end) {
        Pass pass{layer, part};
        for_tiles(begin, end, n, [&](Index first, Index rows) {
            pass.take({x + first * n_in, n_in}, rows);
            if (d_weight || d_bias) pass.to_parameters({d_y + first * n_out, n_out});
            if (d_x) pass.to_input({d_x + first * n_in, n_in}, {d_y + first * n_out, n_out});
        });
    });
    layer.write({d_weight, d_bias, d_gain, d_shift});
}
