"""Matrix products. `choose` picks between a GEMV for few rows and `tiled`. Start reading there."""
