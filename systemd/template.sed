# Derives the template unit edge-agent@.service from edge-agent.service.
s|^Description=.*|& (%i)|
s|/var/lib/edge-agent|&@%i|
s|^StateDirectory=edge-agent|&@%i|
