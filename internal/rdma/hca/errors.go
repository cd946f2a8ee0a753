// Package port chooses and opens the RDMA port that the daemon runs on, and says in one line
// what is wrong when there is none.
package port

import (
	"fmt"

	"ipoibd/internal/rdma/hca"
)

// Failures that may heal by waiting. Match them with errors.Is.
var (
	// ErrAbsent means that a device, an address, a GID or a P_Key is not there.
	ErrAbsent = hca.ErrAbsent
	// ErrDown means that the port is not active.
	ErrDown = hca.ErrDown
)

// transient matches its class without naming it in the message.
type transient struct {
	message string
	class   error
}

func (e transient) Error() string { return e.message }
func (e transient) Unwrap() error { return e.class }

func absent(format string, args ...any) error {
	return transient{fmt.Sprintf(format, args...), ErrAbsent}
}

func down(format string, args ...any) error {
	return transient{fmt.Sprintf(format, args...), ErrDown}
}
