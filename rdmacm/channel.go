package rdmacm

/*
#cgo LDFLAGS: -lrdmacm -libverbs
#include <rdma/rdma_cma.h>

static struct rdma_conn_param *conn_param(struct rdma_cm_event *event) { return &event->param.conn; }
*/
import "C"

import (
	"cmp"
	"errors"
	"syscall"

	"ipoibd/verbs"
)

// EventType is the kind of an event, numbered as enum rdma_cm_event_type.
type EventType int

// The events of a connection with an external queue pair. Others may arrive too.
const (
	AddrResolved    EventType = C.RDMA_CM_EVENT_ADDR_RESOLVED
	AddrError       EventType = C.RDMA_CM_EVENT_ADDR_ERROR
	RouteResolved   EventType = C.RDMA_CM_EVENT_ROUTE_RESOLVED
	RouteError      EventType = C.RDMA_CM_EVENT_ROUTE_ERROR
	ConnectRequest  EventType = C.RDMA_CM_EVENT_CONNECT_REQUEST
	ConnectResponse EventType = C.RDMA_CM_EVENT_CONNECT_RESPONSE
	ConnectError    EventType = C.RDMA_CM_EVENT_CONNECT_ERROR
	Unreachable     EventType = C.RDMA_CM_EVENT_UNREACHABLE
	Rejected        EventType = C.RDMA_CM_EVENT_REJECTED
	Established     EventType = C.RDMA_CM_EVENT_ESTABLISHED
	Disconnected    EventType = C.RDMA_CM_EVENT_DISCONNECTED
	DeviceRemoval   EventType = C.RDMA_CM_EVENT_DEVICE_REMOVAL
	AddrChange      EventType = C.RDMA_CM_EVENT_ADDR_CHANGE
)

func (t EventType) String() string {
	return C.GoString(C.rdma_event_str(C.enum_rdma_cm_event_type(t)))
}

// Event is a copy of an event.
type Event struct {
	Type EventType
	// ID is new for a ConnectRequest: it is on the listener's channel, and the caller's to close.
	ID          *ID
	Errno       syscall.Errno // why it failed, or zero
	Reason      uint16        // Rejected: the code in the REJ
	SRQ         bool          // ConnectRequest, ConnectResponse: the other side's SRQ bit
	PrivateData []byte        // padded with zeros

	Group verbs.AddressVector // MulticastJoin: the way to the group
	QKey  verbs.QKey          // MulticastJoin
}

// Channel delivers the events of its IDs.
type Channel struct {
	channel  *C.struct_rdma_event_channel // nil once closed
	fd       int
	ids      map[*C.struct_rdma_cm_id]*ID
	failures []Event // from the resolver, at most one for each ID; guarded by library
}

// NewChannel opens a channel. It fails with ENODEV while the host has no RDMA device.
func NewChannel() (*Channel, error) {
	library.Lock()
	defer library.Unlock()
	channel, errno := C.rdma_create_event_channel()
	if channel == nil {
		return nil, check("rdma_create_event_channel", -1, errno)
	}
	if err := syscall.SetNonblock(int(channel.fd), true); err != nil {
		C.rdma_destroy_event_channel(channel)
		return nil, check("fcntl", -1, err)
	}
	return &Channel{channel: channel, fd: int(channel.fd), ids: map[*C.struct_rdma_cm_id]*ID{}}, nil
}

// FD is readable while an event may be pending. It stays the channel's.
func (c *Channel) FD() int { return c.fd }

// Next returns a pending event.
func (c *Channel) Next() (event Event, ok bool, err error) {
	if c.channel == nil {
		return Event{}, false, errClosed("rdma_get_cm_event")
	}
	library.Lock()
	defer library.Unlock()
	for {
		if len(c.failures) > 0 {
			event, c.failures = c.failures[0], c.failures[1:]
		} else if event, ok, err = c.nextLocked(); !ok {
			return Event{}, false, err
		}
		if event.ID != nil && event.ID.id != nil { // it may have been closed while the resolver had it
			return event, true, nil
		}
	}
}

func (c *Channel) nextLocked() (event Event, ok bool, err error) {
	var raw *C.struct_rdma_cm_event
	if rc, errno := C.rdma_get_cm_event(c.channel, &raw); rc != 0 { //nolint:gocritic // it sees cgo's generated code
		if errors.Is(errno, syscall.EAGAIN) {
			return Event{}, false, nil
		}
		return Event{}, false, check("rdma_get_cm_event", rc, errno)
	}
	defer C.rdma_ack_cm_event(raw)
	watchLocked(raw.id.verbs)

	event = Event{Type: EventType(raw.event), ID: c.ids[raw.id]}
	if event.Type == ConnectRequest {
		event.ID = c.adopt(raw.id)
	}
	switch {
	case event.Type == Rejected && raw.status > 0:
		event.Reason = uint16(raw.status)
	case raw.status == -1: // the library's own follow-up query failed, and errno is lost
		event.Errno = syscall.ENODEV
	case raw.status < 0:
		event.Errno = syscall.Errno(-raw.status)
	}
	if event.Type == MulticastJoin || event.Type == MulticastError { // whose private data is no data
		event.Group, event.QKey = groupOf(raw)
		return event, true, nil
	}
	param := C.conn_param(raw)
	event.SRQ = param.srq != 0
	if param.private_data != nil {
		event.PrivateData = C.GoBytes(param.private_data, C.int(param.private_data_len))
	}
	return event, true, nil
}

func (c *Channel) adopt(raw *C.struct_rdma_cm_id) *ID {
	id := &ID{id: raw, channel: c}
	c.ids[raw] = id
	return id
}

// Close closes the channel's IDs, and then the channel.
func (c *Channel) Close() (err error) {
	if c.channel == nil {
		return nil
	}
	for _, id := range c.ids {
		err = cmp.Or(err, id.Close())
	}
	destroyChannel(c.channel)
	c.channel = nil
	releaseRemovedDevices()
	return err
}

func errClosed(op string) error { return &verbs.Error{Op: op, Errno: syscall.EBADF} }

// check is the error, if any, of a call that returns -1 and sets errno.
func check(op string, rc C.int, errno error) error {
	if rc == 0 {
		return nil
	}
	e := &verbs.Error{Op: op, Errno: syscall.EIO}
	errors.As(errno, &e.Errno)
	return e
}
