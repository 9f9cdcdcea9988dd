# The link alone: the data, the model and the training are the app's.
extends: demo
network: {clients: 4, aps: 4, side_m: 200}
uplink: {scheme: aligned}
downlink: {scheme: multicast}
