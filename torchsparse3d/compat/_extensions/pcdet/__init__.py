"""OpenPCDet's compiled modules. Its own Python allocates the results, and these fill them."""
