import tempfile

from sentence_transformers import SentenceTransformer
from transformers import BertConfig, BertModel, BertTokenizer

THINGS = ["cat", "dog", "bird", "fish", "horse", "mouse", "sheep", "goat"]
ACTS = ["runs", "sleeps", "eats"]


def build(device):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "now", *THINGS, *ACTS]
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    with tempfile.TemporaryDirectory() as folder:
        BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
        BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
        return SentenceTransformer(folder, device=device)
