// Package monitor tells operators how a node and its cluster are doing. It only reads the node's state, and has no locks.
//
//	counters.go  what the node counts as it serves, and the log of refused callers
//	health.go    assesses a cluster from its map and its nodes' statuses, for `rdram status`
//	metrics.go   the Prometheus metrics
//	pages.go     the HTTP server of metrics and profiles
package monitor
