# The keys are the flags of `rdram serve --help`.
listen: node1:7400
memory: 64GiB
data-dir: /var/lib/remotedram
secrets: /etc/remotedram/secrets

bootstrap-expect: 3
join: [node1, node2, node3]

log-format: json
