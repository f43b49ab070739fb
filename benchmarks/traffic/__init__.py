"""Traffic: trained models on real inputs, where nearly every call has another shape."""
