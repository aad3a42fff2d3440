// Definitions that precede every CUDA source file. Work items are independent, with no shared
// memory or barriers, so the tests can also compile the kernels for one CPU thread.

typedef long long Index;

#define KERNEL extern "C" __global__ void
#define FOR_EACH_ITEM(item)                                                         \
    for (Index item = blockIdx.x * (Index)blockDim.x + threadIdx.x; item < item_count; \
         item += gridDim.x * (Index)blockDim.x)
#define LOG_ZERO __longlong_as_double((long long)0xfff0000000000000ULL)

// A sum of numbers that are given by their logarithms, held relative to its largest term.
struct LogSum {
    double largest = LOG_ZERO, scaled_sum = 0;

    __device__ void add(double log_term) {
        if (log_term > largest) {
            scaled_sum = 1 + scaled_sum * exp(largest - log_term);
            largest = log_term;
        } else if (log_term > largest - 50) {  // Smaller terms are below rounding.
            scaled_sum += exp(log_term - largest);
        }
    }
    __device__ double get_log() const { return largest + log(scaled_sum); }
};
