"""FlexAttention's interface, by tracing its Python functions into kernel text.

attention    the call, and its checks
block_mask   masks that keep only their function, and the tables of torch's
kernel       the kernel round the traced functions
compiled     the way through torch.compile
traced       what a function gets in place of tensors
tape         the calls that it makes on those, and their key
handlers     the operation that each such call is, and `operands` its arguments
arrays       indexing, and short vectors, as arithmetic on their elements
arithmetic   torch's elementwise operations as statements, with `floats` and `integers`
values       those statements' operands, and the kernel's parameters
source       the user's line, for errors and to tell literals from captured numbers
"""
