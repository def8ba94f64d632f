"""The four model APIs: reading their requests and replies, and translating between them."""
