// Package proto holds remotedram's gRPC contract and the code generated from it
// by `make generate`. The service Store, and Status and Admin of the service Node, are public.
// The rest is private to package client and may change between releases.
package proto
