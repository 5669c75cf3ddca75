"""Where TensorBoard reads: layout, stores, publishing, receipts and pruning."""
