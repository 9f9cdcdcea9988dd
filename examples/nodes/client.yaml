# An edge client. Run it on the radio's host: otafl client client.yaml
# It takes the radio's address and keys. So that only this client reaches the node, the node file has
# `listen: tcp://127.0.0.1:5601`, `key: keys/ue0.key_secret` and `allow: [keys/ue0.key]`.
listen: tcp://0.0.0.0:5600
key: keys/ue0.key_secret
allow: [keys/controller.key]
node: tcp://127.0.0.1:5601
node_key: keys/ue0.key
# A function in the working folder that returns this host's training set. Without it: a share of the experiment's.
data: {name: my_data:load, options: {folder: /srv/digits}}
parts: []  # the `module:name` parts that an experiment may have it import, as [my_models:Net]
audit: false  # true lets an experiment with edge.audit fetch the updates by cable
device: cpu
