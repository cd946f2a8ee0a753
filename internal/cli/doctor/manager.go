package doctor

import (
	"time"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/kernelsa"
	"ipoibd/internal/wire"
)

// managerAnswers asks for the path to the port itself, which any full member of the partition is
// given. A limited member has to join the overlay's broadcast group for a moment instead.
// The client ends each request within a few seconds.
func (kernel) managerAnswers(b hca.Binding, ifindex int) (bool, error) {
	client, err := kernelsa.Open(kernelsa.Options{Binding: b, Interface: func() (int, error) { return ifindex, nil }, Wake: func() {}})
	if err != nil {
		return false, err
	}
	defer func() { _ = client.Close() }() // the kernel leaves the group in any case
	if b.PKey == b.PKey.Full() {
		client.FindPath(time.Now(), b.GID.GID)
	} else {
		client.Join(time.Now(), wire.Groups{PKey: b.PKey, Apart: true}.Broadcast(), false)
	}
	for {
		if answer, ok := client.Poll(time.Now()); ok {
			return answer.Err == nil, nil
		}
		time.Sleep(10 * time.Millisecond)
	}
}
