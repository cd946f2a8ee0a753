package rdmacm

// #include <rdma/rdma_cma.h>
import "C"

import (
	"errors"
	"slices"
	"syscall"
	"time"
)

// maxWaitingRoutes bounds the requests in line, which grows while ibacm does not answer.
const maxWaitingRoutes = 4096

// resolver makes the one call of the library that can block: where ibacm runs, rdma_resolve_route
// waits for its answer with no timeout. The library asks it one question at a time, so one
// goroutine serves the process. It is guarded by library.
var resolver struct {
	line    []routeRequest
	running bool
	inHand  *C.struct_rdma_cm_id
	// What was closed while the library had it in hand is destroyed afterwards.
	idClosed      bool
	closedChannel *C.struct_rdma_event_channel
}

type routeRequest struct {
	id      *ID
	raw     *C.struct_rdma_cm_id
	timeout time.Duration
	wake    func()
}

// StartResolveRoute is a ResolveRoute that never blocks, nor does closing the ID meanwhile.
// If it ends in an event that the channel's FD does not show, it calls wake from another goroutine.
func (id *ID) StartResolveRoute(timeout time.Duration, wake func()) error {
	return id.call("rdma_resolve_route", func() (C.int, error) {
		library.Lock()
		defer library.Unlock()
		switch {
		case id.id.verbs == nil: // the library would crash
			return -1, syscall.EINVAL
		case len(resolver.line) == maxWaitingRoutes:
			return -1, syscall.ENOBUFS
		}
		resolver.line = append(resolver.line, routeRequest{id, id.id, timeout, wake})
		if !resolver.running {
			resolver.running = true
			go resolveRoutes()
		}
		return 0, nil
	})
}

func resolveRoutes() {
	library.Lock()
	defer library.Unlock()
	for len(resolver.line) > 0 {
		request := resolver.line[0]
		resolver.line, resolver.inHand = resolver.line[1:], request.raw
		library.Unlock()
		rc, errno := C.rdma_resolve_route(request.raw, C.int(request.timeout.Milliseconds()))
		library.Lock()
		switch {
		case resolver.idClosed:
			C.rdma_destroy_id(request.raw)
		case rc != 0:
			failure := Event{Type: RouteError, ID: request.id, Errno: syscall.EIO}
			errors.As(errno, &failure.Errno)
			request.id.channel.failures = append(request.id.channel.failures, failure)
			request.wake()
		}
		if resolver.closedChannel != nil {
			C.rdma_destroy_event_channel(resolver.closedChannel)
		}
		resolver.inHand, resolver.idClosed, resolver.closedChannel = nil, false, nil
	}
	resolver.running = false
}

// destroyIDLocked destroys an ID now, or else leaves it to the resolver.
func destroyIDLocked(raw *C.struct_rdma_cm_id) error {
	if raw == resolver.inHand {
		resolver.idClosed = true
		return nil
	}
	resolver.line = slices.DeleteFunc(resolver.line, func(r routeRequest) bool { return r.raw == raw })
	rc, errno := C.rdma_destroy_id(raw)
	return check("rdma_destroy_id", rc, errno)
}

// destroyChannel does the same for a channel whose IDs are closed.
func destroyChannel(raw *C.struct_rdma_event_channel) {
	library.Lock()
	defer library.Unlock()
	if resolver.inHand != nil && resolver.inHand.channel == raw {
		resolver.closedChannel = raw
	} else {
		C.rdma_destroy_event_channel(raw)
	}
}
