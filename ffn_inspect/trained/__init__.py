"""What trained weights say about their own arrangement, from one checkpoint and without torch.

`statistics` has the mathematics and `sampling` the reading. `marks` measures one FFN, `mistakes` searches for another
arrangement that fits it, `quantized` and `routers` make their own tests, and `study` draws the conclusions. Only
`results` is free of numpy.
"""
