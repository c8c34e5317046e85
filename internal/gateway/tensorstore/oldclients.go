package tensorstore

import (
	"bytes"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/client"
)

// Before version 0.1.74, TensorStore kept these flags in a generation's last byte, and changed them before it sent the
// generation back as a condition. Such a condition never holds here, so the client would retry for ever. Its requests
// do not say which version it is, but the changed generation gives it away.
const oldBaseFlag, oldNoValueFlag, oldDirtyFlags = 0x01, 0x04, 0x12

var errTooOld = status.Error(codes.FailedPrecondition, "this TensorStore is too old for remotedram; upgrade it to 0.1.74 or later")

// refuseOldClient is called after a condition has failed. It returns errTooOld if the condition is what an old client
// would make of the key's generation or of a missing key, and nil otherwise.
func refuseOldClient(ctx context.Context, c *client.Client, key, condition []byte) error {
	if bytes.Equal(condition, []byte{oldBaseFlag | oldNoValueFlag}) {
		return errTooOld
	} else if len(condition) == 0 || !bytes.Equal(asOldCondition(condition), condition) {
		return nil
	}
	info, _ := c.Stat(ctx, string(key)) // After an error the generation is zero, and nothing matches below.
	current := encodeGeneration(info.Generation)
	// No earlier generation of the key can match, since two never differ only in these flags.
	if !bytes.Equal(current, condition) && bytes.Equal(asOldCondition(current), condition) {
		return errTooOld
	}
	return nil
}

// asOldCondition does to a generation what an old client does. It cuts the generation after the last byte that has the
// base flag, and clears that byte's dirty flags.
func asOldCondition(generation []byte) []byte {
	for end := len(generation); end > 0; end-- {
		if last := generation[end-1]; last&oldBaseFlag != 0 {
			return append(bytes.Clone(generation[:end-1]), last&^oldDirtyFlags)
		}
	}
	return nil
}
