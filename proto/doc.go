// Package proto holds remotedram's gRPC contract and the code generated from it
// by `make generate`. Status and Order are public. The rest is private to
// package client and may change between releases.
package proto
