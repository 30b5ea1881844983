"""Max, average and Lp pooling over fixed and adaptive windows."""
