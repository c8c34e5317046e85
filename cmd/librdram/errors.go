package main

import (
	"fmt"

	"github.com/remotedram/remotedram/internal/base/parse"
)

// invalid returns an error that becomes RDRAM_INVALID.
func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", parse.ErrInvalid, fmt.Sprintf(format, args...))
}

// catchPanic runs work, and turns a panic into an error. Otherwise the panic would end the caller's process.
func catchPanic(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("a bug in remotedram: %v", cause)
		}
	}()
	return work()
}
