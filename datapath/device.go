//go:build cgo

package datapath

import (
	"fmt"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/hca/adapter"
	"ipoibd/verbs"
)

// NewConfig returns a Config whose Device and Binding name an active port of dev, one of that port's
// GIDs and a row of its partition table. The caller fills in the rest. The device stays the caller's,
// who passes its events to Path.DeviceEvent, and closes it after the Path.
func NewConfig(dev *verbs.Device, port uint8, gid verbs.GIDEntry, pkeyIndex uint16) (Config, error) {
	device := adapter.New(dev, port)
	attr, err := device.Port()
	if err != nil {
		return Config{}, fmt.Errorf("port %s:%d: %w", dev.Attr().Name, port, err)
	}
	binding := hca.Binding{Port: port, Attr: attr, GID: gid, PKeyIndex: pkeyIndex}
	if pkeys, _ := device.PKeys(); int(pkeyIndex) < len(pkeys) { // otherwise Check says what is wrong
		binding.PKey = pkeys[pkeyIndex]
	}
	if err := binding.Check(device); err != nil {
		return Config{}, err
	}
	return Config{Device: device, Binding: binding}, nil
}
