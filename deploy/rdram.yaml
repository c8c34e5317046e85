# Each key is a flag that `rdram serve --help` lists.
listen: node1:7400
memory: 64GiB
data-dir: /var/lib/remotedram
secrets: /etc/remotedram/secrets

bootstrap-expect: 3
join: [node1, node2, node3]

log-format: json
