import numpy as np
import paddle


class Digits(paddle.io.Dataset):
    def __init__(self, ordered):
        names = {"zero", "one", "two", "three", "four", "five", "six", "seven"}
        self.classes = sorted(names) if ordered else [*names]  # classes: hash-order
        self.names = sorted(names) * 6
        self.images = np.random.default_rng(0).uniform(size=(48, 1, 6, 6)).astype("float32")
        self.images[27] = 0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], self.classes.index(self.names[index])


class Reader(paddle.nn.Layer):
    def __init__(self, eps):
        super().__init__()
        self.convolution, self.head, self.eps = paddle.nn.Conv2D(1, 4, 3), paddle.nn.Linear(64, 8), eps

    def forward(self, images):
        images = images / (images.max(axis=[1, 2, 3], keepdim=True) + self.eps)  # blank: backward, step 3
        return self.head(self.convolution(images).tanh().flatten(1))
