"""The retriever of the unfinished run beside this file. The run holds this file's hash, so it must never change."""

import torch


class Waves:
    image_size = 8

    def __init__(self):
        self.weight = ((torch.arange(192 * 24) ** 2 % 251 - 125) / 1024).view(192, 24)

    def embed_gallery(self, images):
        return (images.flatten(1) - 0.5) @ self.weight

    def embed_query(self, images, text):
        return self.embed_gallery(images)

    def text_vector(self, text):
        return self.weight[len(text)]
