package doctor

import (
	"time"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/kernelsa"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

// managerAnswers asks for the paths to kernel IPoIB's broadcast group and to the port itself. A
// manager gives the first to any member of the group, and the second to any full member of the
// partition. The client ends each request within a few seconds.
func (kernel) managerAnswers(b hca.Binding) (bool, error) {
	const pause = 10 * time.Millisecond
	client, err := kernelsa.Open(kernelsa.Options{Binding: b, Wake: func() {}})
	if err != nil {
		return false, err
	}
	defer func() { _ = client.Close() }() // it has only asked
	targets := []verbs.GID{wire.Groups{PKey: b.PKey}.Broadcast(), b.GID.GID}
	for _, gid := range targets {
		client.FindPath(time.Now(), gid)
	}
	for owed := len(targets); owed > 0; {
		switch answer, ok := client.Poll(time.Now()); {
		case !ok:
			time.Sleep(pause)
		case answer.Err == nil:
			return true, nil
		default:
			owed--
		}
	}
	return false, nil
}
