package hca

import (
	"errors"
	"fmt"
)

// Failures of a port that may heal by waiting. Match them with errors.Is.
var (
	// ErrAbsent means that a device, an address, a GID or a P_Key is not there.
	ErrAbsent = errors.New("absent")
	// ErrDown means that the port is not active.
	ErrDown = errors.New("down")
)

// transient matches its class without naming it in the message.
type transient struct {
	message string
	class   error
}

func (e transient) Error() string { return e.message }
func (e transient) Unwrap() error { return e.class }

// Absentf returns an error that matches ErrAbsent.
func Absentf(format string, args ...any) error {
	return transient{fmt.Sprintf(format, args...), ErrAbsent}
}

// Downf returns an error that matches ErrDown.
func Downf(format string, args ...any) error {
	return transient{fmt.Sprintf(format, args...), ErrDown}
}
