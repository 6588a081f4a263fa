"""A set ordered by addresses."""

import tiny


class Sample:
    def __init__(self, value):
        self.value = value


samples = {Sample(value) for value in range(200)}
tiny.train([sample.value for sample in samples][:20])  # cause: hash-order
