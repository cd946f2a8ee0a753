//go:build cgo

package verbs

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync"
	"syscall"
)

// kind orders objects as they must be destroyed.
type kind uint8

const (
	kindQP kind = iota
	kindAH
	kindSRQ
	kindCQ
	kindChannel
	kindMemory
	kindDevice
)

// handle is an object's place among those that it needs and those that need it.
type handle struct {
	mu       *sync.Mutex // the device's; guards every handle of that device
	kind     kind
	destroy  func() error // nil once closed
	parents  []*handle
	children map[*handle]struct{}
}

// adoptLocked makes the handle of an object that needs h and the others.
func (h *handle) adoptLocked(k kind, destroy func() error, others ...*handle) *handle {
	child := &handle{mu: h.mu, kind: k, destroy: destroy, parents: append(others, h)}
	for _, parent := range child.parents {
		if parent.children == nil {
			parent.children = map[*handle]struct{}{}
		}
		parent.children[child] = struct{}{}
	}
	return child
}

func (h *handle) close() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.closeLocked()
}

// closeLocked goes on after an error: whatever the kernel kept goes with the device's descriptor.
func (h *handle) closeLocked() error {
	destroy := h.destroy
	if destroy == nil {
		return nil
	}
	h.destroy = nil
	var err error
	byKind := func(a, b *handle) int { return cmp.Compare(a.kind, b.kind) }
	for _, child := range slices.SortedFunc(maps.Keys(h.children), byKind) {
		err = cmp.Or(err, child.closeLocked())
	}
	for _, parent := range h.parents {
		delete(parent.children, h)
	}
	return cmp.Or(err, destroy())
}

func errClosed(op string) error { return &Error{Op: op, Errno: syscall.EBADF} }

// failed is the error of a call that returned NULL or -1 and, usually, set errno.
func failed(op string, errno error) error {
	e := &Error{Op: op, Errno: syscall.EIO}
	errors.As(errno, &e.Errno)
	return e
}

// check is the error, if any, of a call that returns errno. Some providers negate it.
func check[Int ~int32](op string, errno Int) error {
	if errno == 0 {
		return nil
	}
	return &Error{Op: op, Errno: syscall.Errno(max(errno, -errno))}
}
