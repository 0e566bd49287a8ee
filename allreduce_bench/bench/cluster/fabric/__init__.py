"""The emulated network: namespaces, veth pairs and token buckets, built without root."""
