"""`samerun align`: find where a port first departs from its reference.

The reference runs first, and writes each step to disk. The port then starts every step from the reference's weights,
and its optimizer gets the reference's gradients, so rounding errors do not accumulate. Tolerances come from a further
run of the reference, whose values are disturbed by the size of rounding.

`diagnosis` chooses between the two comparisons, `by_op` and `by_sample`.
"""
