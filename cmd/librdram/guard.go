package main

import (
	"fmt"

	"github.com/remotedram/remotedram/internal/base/parse"
)

var errInvalid = parse.ErrInvalid

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", errInvalid, fmt.Sprintf(format, args...))
}

// guard turns a panic, which would end the caller's process, into an error.
func guard(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("a bug in remotedram: %v", cause)
		}
	}()
	return work()
}
