// Set sums[run] to the sum of values[order[k]] for offsets[run] <= k < offsets[run + 1].
// A null `order` is the identity. With `is_log`, values and sums are logarithms.
KERNEL sum_runs(Index item_count, double* sums, const double* values, const Index* order,
                const Index* offsets, Index is_log) {
    FOR_EACH_ITEM(run) {
        double sum = 0;
        LogSum log_sum;
        for (Index k = offsets[run]; k < offsets[run + 1]; ++k) {
            double value = values[order ? order[k] : k];
            if (is_log) log_sum.add(value);
            else sum += value;
        }
        sums[run] = is_log ? log_sum.get_log() : sum;
    }
}
