"""Loading, sharding and running stock transformers models on packs."""
