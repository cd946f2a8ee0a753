// Package rxe works around the faults of SoftRoCE, the kernel's rxe driver:
//
//   - Deleting a device raises no event, yet waits until every program has closed it. Wrap supplies
//     the event.
//   - A device whose network interface loses its routes may never make a connection again. Wrap
//     notices the loss, and Tend makes the device anew.
//
// Two more workarounds cannot live here:
//
//   - librdmacm keeps a context open that no call closes, which would hold up a deletion for good.
//     rdmacm/removal.go frees it, since that takes cgo and the library's own structures.
//   - A shared receive queue loses the buffer that a queue pair was filling when it was destroyed.
//     Package datapath audits its queues for those, since only a worker sees the order of completions.
//
// Package datapath also reads verbs.DeviceAttr.SoftRoCE to size its memory and to class a failed receive.
package rxe
