// Command librdram is the C library. Build it with -buildmode=c-shared; rdram.h
// is its contract.
//
// C sees Go's objects only as handles, so a stale one is an error and no crash.
// Every pointer and size is checked as far as it can be before it is used, and
// every panic is caught before it reaches C.
package main

import "github.com/remotedram/remotedram/internal/transport/device"

func init() { device.ProbeWithoutFaults() }

func main() {}
