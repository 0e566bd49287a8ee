"""The fabric is an emulated network of namespaces, veth pairs and token buckets, without root."""
