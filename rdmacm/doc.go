// Package rdmacm binds the part of librdmacm that connects reliable queue pairs which the
// caller creates and moves itself. No call blocks, and events are acknowledged before they are
// returned. Errors are of type *verbs.Error.
//
// One goroutine at a time may use a Channel and its IDs. Every Close may be repeated, and calls
// on a closed object fail with EBADF.
package rdmacm
