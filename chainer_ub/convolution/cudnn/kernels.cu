// im2col, its adjoint, and the first stage of a bias gradient. The includer defines Real, the
// images' type, and Wide, the type of columns and sums. No thread depends on another.

typedef long long i64;

#define IMAGES i64 count, i64 n, i64 c, i64 h, i64 w, i64 n_step, i64 c_step, i64 h_step, i64 w_step
#define WINDOW                                                    \
    i64 out_h, i64 kernel_h, i64 stride_h, i64 pad_h, i64 dilate_h, \
    i64 out_w, i64 kernel_w, i64 stride_w, i64 pad_w, i64 dilate_w
#define EACH(i) \
    for (i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x; i < count; i += gridDim.x * (i64)blockDim.x)

// Columns are [channel][tap][image][position]. A thread fills the taps of one position.
extern "C" __global__ void unfold(const Real *images, Wide *columns, IMAGES, WINDOW) {
    const i64 row = n * out_h * out_w;
    EACH(i) {
        const i64 channel = i / row, place = i % row;
        const i64 left = place % out_w * stride_w - pad_w, top = place / out_w % out_h * stride_h - pad_h;
        const Real *plane = images + place / (out_h * out_w) * n_step + channel * c_step;
        Wide *to = columns + channel * kernel_h * kernel_w * row + place;
        for (i64 ky = 0, y = top; ky < kernel_h; ky++, y += dilate_h)
            for (i64 kx = 0, x = left; kx < kernel_w; kx++, x += dilate_w, to += row)
                *to = y >= 0 && y < h && x >= 0 && x < w ? (Wide)plane[y * h_step + x * w_step] : (Wide)0;
    }
}

// A thread gathers one value of the images, so the order of the sum is fixed.
extern "C" __global__ void fold(Real *images, const Wide *columns, IMAGES, WINDOW) {
    EACH(i) {
        const i64 x = i % w, y = i / w % h, channel = i / (w * h) % c, image = i / (w * h * c);
        Wide sum = 0;
        for (i64 ky = 0; ky < kernel_h; ky++) {
            const i64 down = y + pad_h - ky * dilate_h;
            if (down < 0 || down % stride_h || down / stride_h >= out_h) continue;
            for (i64 kx = 0; kx < kernel_w; kx++) {
                const i64 across = x + pad_w - kx * dilate_w;
                if (across < 0 || across % stride_w || across / stride_w >= out_w) continue;
                const i64 tap = (channel * kernel_h + ky) * kernel_w + kx;
                sum += columns[((tap * n + image) * out_h + down / stride_h) * out_w + across / stride_w];
            }
        }
        images[image * n_step + channel * c_step + y * h_step + x * w_step] = (Real)sum;
    }
}

// Sums are [channel][lane]. A lane takes every `lanes`-th position of every `shares`-th image.
// Neighbouring threads read neighbouring addresses, whether channels come first or last.
extern "C" __global__ void partial_sums(const Real *images, Wide *sums, IMAGES, i64 lanes, i64 shares) {
    const i64 parts = lanes * shares;
    const bool channels_last = c_step == 1;
    EACH(i) {
        const i64 channel = channels_last ? i % c : i / parts, part = channels_last ? i / c : i % parts;
        Wide sum = 0;
        for (i64 place = part % lanes; place < h * w; place += lanes) {
            const Real *from = images + channel * c_step + place / w * h_step + place % w * w_step;
            for (i64 image = part / lanes; image < n; image += shares) sum += (Wide)from[image * n_step];
        }
        sums[channel * parts + part] = sum;
    }
}
