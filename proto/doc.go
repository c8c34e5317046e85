// Package proto holds remotedram's gRPC contract and the code generated from it
// by `make generate`. Status is public. Session and Exchange are private to
// package client and may change between releases.
package proto
