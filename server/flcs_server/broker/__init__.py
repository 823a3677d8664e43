"""The MQTT broker that `listen` uses."""
