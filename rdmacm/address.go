package rdmacm

// #include <rdma/rdma_cma.h>
import "C"

import (
	"encoding/binary"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"unsafe"

	"ipoibd/verbs"
)

// sockaddr converts an address, whose zone is an interface's index or name.
// An invalid address becomes NULL.
func sockaddr(addr netip.AddrPort) (*C.struct_sockaddr, error) {
	ip := addr.Addr().Unmap()
	if !ip.IsValid() {
		return nil, nil
	}
	port := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, addr.Port()))
	if ip.Is4() {
		raw := &syscall.RawSockaddrInet4{Family: syscall.AF_INET, Port: port, Addr: ip.As4()}
		return (*C.struct_sockaddr)(unsafe.Pointer(raw)), nil
	}
	raw := &syscall.RawSockaddrInet6{Family: syscall.AF_INET6, Port: port, Addr: ip.As16()}
	if index, err := strconv.ParseUint(ip.Zone(), 10, 32); err == nil {
		raw.Scope_id = uint32(index)
	} else if ip.Zone() != "" {
		link, err := net.InterfaceByName(ip.Zone())
		if err != nil {
			return nil, &verbs.Error{Op: "if_nametoindex", Errno: syscall.ENODEV}
		}
		raw.Scope_id = uint32(link.Index)
	}
	return (*C.struct_sockaddr)(unsafe.Pointer(raw)), nil
}

// Peer returns the other side's IP address, without a zone.
func (id *ID) Peer() netip.Addr {
	if id.id == nil {
		return netip.Addr{}
	}
	raw := C.rdma_get_peer_addr(id.id)
	switch raw.sa_family {
	case syscall.AF_INET:
		return netip.AddrFrom4((*syscall.RawSockaddrInet4)(unsafe.Pointer(raw)).Addr)
	case syscall.AF_INET6:
		return netip.AddrFrom16((*syscall.RawSockaddrInet6)(unsafe.Pointer(raw)).Addr).Unmap()
	default:
		return netip.Addr{}
	}
}
