package port

import (
	"cmp"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"ipoibd/internal/rdma/hca"
)

// explainUnlisted says why libibverbs lists no device, or not the one named.
// root is the host's file system.
func explainUnlisted(root fs.FS, name string) error {
	kernelDevices, _ := fs.ReadDir(root, "sys/class/infiniband") // absent without ib_core
	var first error
	for _, entry := range kernelDevices {
		if name == "" || entry.Name() == name {
			first = cmp.Or(first, explainDevice(root, entry.Name()))
		}
	}
	switch {
	case first != nil:
		return first
	case name != "":
		return noSuchDevice(name)
	}
	return hca.Absentf("no RDMA device: load the adapter's driver, or add SoftRoCE with `rdma link add rxe0 type rxe netdev eth0`")
}

// explainDevice returns nil for a device that is on its way in or out.
func explainDevice(root fs.FS, name string) error {
	const class = "sys/class/infiniband_verbs"
	nodes, err := fs.ReadDir(root, class)
	if err != nil {
		return fmt.Errorf("RDMA device %s is closed to programs because the ib_uverbs module is not loaded: run `modprobe ib_uverbs`", name)
	}
	for _, node := range nodes {
		owner, _ := fs.ReadFile(root, path.Join(class, node.Name(), "ibdev")) // not every entry is a node
		if strings.TrimSpace(string(owner)) != name {
			continue
		}
		file := path.Join("dev/infiniband", node.Name())
		if _, err := fs.Stat(root, file); err != nil {
			return hca.Absentf("RDMA device %s has no /%s here: pass it into the container, or turn PrivateDevices= off", name, file)
		}
		return fmt.Errorf("libibverbs has no provider for RDMA device %s: install the ibverbs-providers package", name)
	}
	return nil
}
