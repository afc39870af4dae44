"""`torchsparse.backends`: switches that scripts set. Nothing reads them."""

benchmark = False
allow_tf32 = True
allow_fp16 = True
hash_rsv_ratio = 2
