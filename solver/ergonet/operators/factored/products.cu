// The factors of P for a block of source states; see kernels.py for the factorisation.
// `table` has a row of `unit_count` entries for each source, as in factors.py.

typedef unsigned short Bfloat16;

__device__ void convert(double value, double* output) { *output = value; }

// Round to nearest even, because tensor cores may truncate.
__device__ void convert(double value, Bfloat16* output) {
    unsigned bits = __float_as_uint((float)value);
    *output = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
__device__ double widen(double value) { return value; }
__device__ double widen(Bfloat16 value) { return __uint_as_float((unsigned)value << 16); }

// Return the probability that `bit_count` units take the values of the lowest bits of `bits`.
__device__ double multiply_probabilities(const double* row, int bit_count, int bits) {
    double product = 1;
    for (int unit = 0; unit < bit_count; ++unit) {
        double rare = fabs(row[unit]);
        bool is_rare = (bits >> unit & 1) == (__double_as_longlong(row[unit]) >= 0);
        product *= is_rare ? rare : 1 - rare;
    }
    return product;
}

// Set row s of `factor` to scales[s] times the joint distribution of `half_count` units from
// `first_unit`. A work item writes the entries that share their lowest `lane_bits` bits.
template <typename Value>
__device__ void fill_factor(Index item, Value* factor, const double* table, const Index* sources,
                            const double* scales, Index unit_count, Index first_unit,
                            int half_count, int lane_bits) {
    Index source = item >> lane_bits;
    int lane = item & ((1 << lane_bits) - 1);
    const double* row = table + sources[source] * unit_count + first_unit;
    Value* output = factor + (source << half_count) + lane;
    double lane_product = scales[source] * multiply_probabilities(row, lane_bits, lane);

    int middle_bits = half_count - lane_bits < 3 ? half_count - lane_bits : 3;
    int outer_bits = half_count - lane_bits - middle_bits;
    double products[8] = {lane_product};
#pragma unroll
    for (int unit = 0; unit < 3; ++unit) {
        if (unit >= middle_bits) break;
        double down = multiply_probabilities(row + lane_bits + unit, 1, 0);
        double up = multiply_probabilities(row + lane_bits + unit, 1, 1);
#pragma unroll
        for (int index = 0; index < 1 << unit; ++index) {
            products[index + (1 << unit)] = products[index] * up;
            products[index] *= down;
        }
    }
    for (int outer = 0; outer < 1 << outer_bits; ++outer) {
        double outer_product =
            multiply_probabilities(row + lane_bits + middle_bits, outer_bits, outer);
#pragma unroll
        for (int middle = 0; middle < 8; ++middle) {
            if (middle >> middle_bits) break;
            convert(products[middle] * outer_product,
                    output + ((outer << middle_bits | middle) << lane_bits));
        }
    }
}

// Move each source's entry for its excluded row from `high` to `extracted`, so that GEMM omits it.
template <typename Value>
__device__ void extract_row(Index source, Value* high, double* extracted, const Index* excluded,
                            Index high_count, Index low_count) {
    Value* entry = high + (source << high_count) + (excluded[source] >> low_count);
    extracted[source] = widen(*entry);
    *entry = 0;
}

// Add those rows to `output`, without their excluded targets. A work item takes one column of a run
// of sources; they are sorted by row, so it seldom needs an atomic addition.
template <typename Value>
__device__ void restore_rows(Index item, double* output, const Value* low, const double* extracted,
                             const Index* excluded, Index source_count, Index run_length,
                             Index low_count) {
    Index column = item & ((1 << low_count) - 1), first = (item >> low_count) * run_length;
    Index stop = first + run_length < source_count ? first + run_length : source_count;
    double sum = 0;
    for (Index source = first; source < stop; ++source) {
        Index row = excluded[source] >> low_count, target = row << low_count | column;
        if (target != excluded[source])
            sum += extracted[source] * widen(low[source << low_count | column]);
        if (source + 1 == stop || excluded[source + 1] >> low_count != row) {
            atomicAdd(output + target, sum);
            sum = 0;
        }
    }
}

#define DEFINE_KERNELS(suffix, Value)                                                              \
    KERNEL fill_factor_##suffix(Index item_count, Value* factor, const double* table,              \
                                const Index* sources, const double* scales, Index unit_count,      \
                                Index first_unit, Index half_count, Index lane_bits) {             \
        FOR_EACH_ITEM(item)                                                                        \
        fill_factor(item, factor, table, sources, scales, unit_count, first_unit, half_count,      \
                    lane_bits);                                                                    \
    }                                                                                              \
    KERNEL extract_rows_##suffix(Index item_count, Value* high, double* extracted,                 \
                                 const Index* excluded, Index high_count, Index low_count) {       \
        FOR_EACH_ITEM(source)                                                                      \
        extract_row(source, high, extracted, excluded, high_count, low_count);                     \
    }                                                                                              \
    KERNEL restore_rows_##suffix(Index item_count, double* output, const Value* low,               \
                                 const double* extracted, const Index* excluded,                   \
                                 Index source_count, Index run_length, Index low_count) {          \
        FOR_EACH_ITEM(item)                                                                        \
        restore_rows(item, output, low, extracted, excluded, source_count, run_length, low_count); \
    }
DEFINE_KERNELS(double, double)
DEFINE_KERNELS(bfloat16, Bfloat16)

// As fill_factor, in logarithms, with a work item for each entry.
KERNEL fill_log_factor(Index item_count, double* factor, const double* table, const Index* sources,
                       const double* log_scales, Index unit_count, Index first_unit,
                       Index half_count) {
    FOR_EACH_ITEM(item) {
        Index source = item >> half_count;
        const double* row = table + sources[source] * unit_count + first_unit;
        double sum = log_scales ? log_scales[source] : 0;
        for (int unit = 0; unit < half_count; ++unit) {
            double log_rare = -fabs(row[unit]);
            if ((item >> unit & 1) == (row[unit] > 0)) sum += log_rare;
            else if (log_rare > -50) sum += log1p(-exp(log_rare));
        }
        factor[item] = sum;
    }
}

// Add exp(high + low) over a block of sources to each target's sum. `excluded` may be null.
KERNEL add_log_products(Index item_count, LogSum* sums, const double* high, const double* low,
                        const Index* excluded, Index source_count, Index high_count,
                        Index low_count) {
    FOR_EACH_ITEM(target) {
        Index row = target >> low_count, column = target & ((1 << low_count) - 1);
        LogSum sum = sums[target];
        for (Index source = 0; source < source_count; ++source) {
            double log_high = high[source << high_count | row];
            if (log_high < sum.largest - 50 || (excluded && excluded[source] == target)) continue;
            sum.add(log_high + low[source << low_count | column]);
        }
        sums[target] = sum;
    }
}
