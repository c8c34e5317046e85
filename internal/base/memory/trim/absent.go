//go:build !cgo

package trim

func trim() {}

func fixThresholds() {}
