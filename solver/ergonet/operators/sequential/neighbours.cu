// Sums over the neighbours of each local state; see stencil.py. Vectors are read from a halo, in
// which the block of 2^block_bits states numbered b has the position slots[b].

#define LAYOUT_PARAMETERS \
    Index first_state, Index unit_count, Index block_bits, const Index *masks, const Index *slots
#define LAYOUT {first_state, (int)unit_count, (int)block_bits, masks, slots}
// Either `table`, by unit and local state, or the fields of FactoredRates in rates.py.
#define RATE_PARAMETERS                                                              \
    const double *table, const double *low, const double *middle, const double *high, \
        const double *update_intervals, Index parity_stride
#define RATES {table, low, middle, high, update_intervals, parity_stride, item_count}

struct Layout {
    Index first_state;
    int unit_count, block_bits;
    const Index *masks, *slots;  // Null slots are the identity.

    __device__ Index locate(Index state) const {
        if (!slots) return state;
        return slots[state >> block_bits] << block_bits | (state & ((1 << block_bits) - 1));
    }
};

struct Rates {
    const double *table, *low, *middle, *high, *update_intervals;
    Index parity_stride, local_count;

    // Return these rates with their pointers advanced to the entries of one local state.
    __device__ Rates select(const Layout& layout, Index item) const {
        Rates selected = *this;
        Index state = layout.first_state + item, row_length = 2 * layout.unit_count;
        if (table) {
            selected.table += item;
        } else {
            selected.low += (__popcll(state >> 4) & 1) * parity_stride + (state & 15);
            selected.middle += ((state & ((1 << layout.block_bits) - 1)) >> 4) * row_length;
            selected.high += (state >> layout.block_bits) * row_length;
        }
        return selected;
    }
    __device__ double get(Index state, int unit) const {
        if (table) return table[unit * local_count];
        int entry = 2 * unit + (state >> unit & 1);
        return 1 / (update_intervals[unit] + low[entry * 16] * (middle[entry] * high[entry]));
    }
};

// `diagonal` may be null, and is so with `is_log`.
KERNEL sum_neighbours(Index item_count, double* __restrict__ output, const double* diagonal,
                      const double* __restrict__ halo, LAYOUT_PARAMETERS, RATE_PARAMETERS,
                      Index is_log) {
    const Layout layout = LAYOUT;
    FOR_EACH_ITEM(item) {
        Index state = first_state + item;
        const Rates rates = Rates RATES.select(layout, item);
        if (is_log) {
            LogSum sum;
            for (int unit = 0; unit < unit_count; ++unit)
                sum.add(rates.get(state, unit) + halo[layout.locate(state ^ masks[unit])]);
            output[item] = sum.get_log();
        } else {
            double sum = diagonal ? diagonal[item] * halo[layout.locate(state)] : 0;
#pragma unroll 4
            for (int unit = 0; unit < unit_count; ++unit)
                sum += rates.get(state, unit) * halo[layout.locate(state ^ masks[unit])];
            output[item] = sum;
        }
    }
}

__device__ void add_log_atomically(double* address, double log_term) {
    unsigned long long *bits = (unsigned long long*)address, observed = *bits, expected;
    do {
        expected = observed;
        LogSum sum;
        sum.add(__longlong_as_double(expected));
        sum.add(log_term);
        observed = atomicCAS(bits, expected, __double_as_longlong(sum.get_log()));
    } while (observed != expected);
}

// Add the terms of each local state's inward rates to one of `copy_count` coarse matrices.
// The copies reduce contention between atomic additions, and keep each sum short.
KERNEL add_to_coarse_matrix(Index item_count, double* matrices, const double* halo,
                            const short* halo_labels, LAYOUT_PARAMETERS, RATE_PARAMETERS,
                            Index is_log, Index include_diagonal, Index aggregate_count,
                            Index copy_count) {
    const Layout layout = LAYOUT;
    FOR_EACH_ITEM(item) {
        Index state = first_state + item, label = halo_labels[layout.locate(state)];
        const Rates rates = Rates RATES.select(layout, item);
        double* column = matrices + item % copy_count * aggregate_count * aggregate_count + label;
        for (int unit = 0; unit < unit_count; ++unit) {
            Index source = layout.locate(state ^ masks[unit]);
            if (halo_labels[source] == label && !include_diagonal) continue;
            double* entry = column + halo_labels[source] * aggregate_count;
            if (is_log) add_log_atomically(entry, rates.get(state, unit) + halo[source]);
            else atomicAdd(entry, rates.get(state, unit) * halo[source]);
        }
    }
}
