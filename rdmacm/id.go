package rdmacm

// #include <rdma/rdma_cma.h>
import "C"

import (
	"net/netip"
	"time"
	"unsafe"
)

// ID is a listener, or one end of a connection.
type ID struct {
	id      *C.struct_rdma_cm_id // nil once closed
	channel *Channel
}

// NewID makes an ID in the TCP port space.
func (c *Channel) NewID() (*ID, error) { return c.newID(C.RDMA_PS_TCP) }

func (c *Channel) newID(space C.enum_rdma_port_space) (*ID, error) {
	const op = "rdma_create_id"
	if c.channel == nil {
		return nil, errClosed(op)
	}
	var raw *C.struct_rdma_cm_id
	if rc, errno := C.rdma_create_id(c.channel, &raw, nil, space); rc != 0 { //nolint:gocritic // it sees cgo's generated code
		return nil, check(op, rc, errno)
	}
	return c.adopt(raw), nil
}

// Close destroys the ID. The kernel tells the other side: by a REJ during set-up, else by a DREQ or DREP.
func (id *ID) Close() error {
	raw := id.id
	if raw == nil {
		return nil
	}
	id.id = nil
	delete(id.channel.ids, raw)
	library.Lock()
	defer library.Unlock()
	return destroyIDLocked(raw)
}

// call runs a function of the library on an ID that is still open.
func (id *ID) call(op string, function func() (C.int, error)) error {
	if id.id == nil {
		return errClosed(op)
	}
	rc, errno := function()
	return check(op, rc, errno)
}

// Migrate moves the ID and its pending events to another channel.
func (id *ID) Migrate(to *Channel) error {
	const op = "rdma_migrate_id"
	if to.channel == nil {
		return errClosed(op)
	}
	err := id.call(op, func() (C.int, error) {
		rc, errno := C.rdma_migrate_id(id.id, to.channel)
		return rc, errno
	})
	if err == nil {
		delete(id.channel.ids, id.id)
		id.channel, to.ids[id.id] = to, id
	}
	return err
}

// Device returns the device and port that the ID is bound to, or "" if there is none yet.
func (id *ID) Device() (name string, port uint8) {
	if id.id == nil || id.id.verbs == nil {
		return "", 0
	}
	return C.GoString(&id.id.verbs.device.name[0]), uint8(id.id.port_num)
}

// SetTOS sets the IP type of service of a connection, before ResolveRoute, or of a listener's connections.
func (id *ID) SetTOS(tos uint8) error { return setOption(id, C.RDMA_OPTION_ID_TOS, tos) }

// SetAckTimeout sets the timeout that QPAttr reports, as n in 4.096 µs × 2^n.
func (id *ID) SetAckTimeout(n uint8) error { return setOption(id, C.RDMA_OPTION_ID_ACK_TIMEOUT, n) }

// SetReuseAddr lets Bind share a port with IDs that do not listen.
func (id *ID) SetReuseAddr(on bool) error {
	return setOption(id, C.RDMA_OPTION_ID_REUSEADDR, int32(flag(on)))
}

// SetAFOnly says, before Bind, whether an IPv6 listener leaves IPv4 alone.
func (id *ID) SetAFOnly(on bool) error {
	return setOption(id, C.RDMA_OPTION_ID_AFONLY, int32(flag(on)))
}

func setOption[T uint8 | int32](id *ID, option C.int, value T) error {
	return id.call("rdma_set_option", func() (C.int, error) {
		rc, errno := C.rdma_set_option(id.id, C.RDMA_OPTION_ID, option, unsafe.Pointer(&value), C.size_t(unsafe.Sizeof(value))) //nolint:gocritic // it sees cgo's generated code
		return rc, errno
	})
}

func flag(on bool) C.uint8_t {
	if on {
		return 1
	}
	return 0
}

// Bind gives the ID a local address. A link-local one needs a zone.
func (id *ID) Bind(addr netip.AddrPort) error {
	local, err := sockaddr(addr)
	if err != nil {
		return err
	}
	return id.bind(local)
}

func (id *ID) bind(local *C.struct_sockaddr) error {
	return id.call("rdma_bind_addr", func() (C.int, error) {
		library.Lock()
		defer library.Unlock()
		rc, errno := C.rdma_bind_addr(id.id, local)
		watchLocked(id.id.verbs)
		return rc, errno
	})
}

// Listen starts to take requests. Beyond backlog unread ones, the kernel drops them without a REJ.
func (id *ID) Listen(backlog int) error {
	return id.call("rdma_listen", func() (C.int, error) {
		library.Lock()
		defer library.Unlock()
		rc, errno := C.rdma_listen(id.id, C.int(backlog))
		watchLocked(id.id.verbs)
		return rc, errno
	})
}

// ResolveAddr looks for the device that reaches to, and ends in AddrResolved or AddrError.
// If from is invalid, the host's routes choose the source.
func (id *ID) ResolveAddr(from netip.Addr, to netip.AddrPort, timeout time.Duration) error {
	local, err := sockaddr(netip.AddrPortFrom(from, 0))
	if err != nil {
		return err
	}
	remote, err := sockaddr(to)
	if err != nil {
		return err
	}
	return id.resolve(local, remote, timeout)
}

func (id *ID) resolve(local, remote *C.struct_sockaddr, timeout time.Duration) error {
	return id.call("rdma_resolve_addr", func() (C.int, error) {
		rc, errno := C.rdma_resolve_addr(id.id, local, remote, C.int(timeout.Milliseconds()))
		return rc, errno
	})
}

// ResolveRoute follows AddrResolved, and ends in RouteResolved or RouteError.
// Where ibacm runs it waits for that, with no timeout: see StartResolveRoute.
func (id *ID) ResolveRoute(timeout time.Duration) error {
	return id.call("rdma_resolve_route", func() (C.int, error) {
		rc, errno := C.rdma_resolve_route(id.id, C.int(timeout.Milliseconds()))
		return rc, errno
	})
}
