"""Source models: locating them, analyzing their structure, running them layer by layer, and preparing their text."""
