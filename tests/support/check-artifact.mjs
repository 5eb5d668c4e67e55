// The checks that upload-artifact makes before it sends anything, from its own library.
import {readdirSync} from 'node:fs'
import {join} from 'node:path'

import {isGhes} from '../../.tools/node/node_modules/@actions/artifact/lib/internal/shared/config.js'
import {GHESNotSupportedError} from '../../.tools/node/node_modules/@actions/artifact/lib/internal/shared/errors.js'
import {validateArtifactName, validateFilePath} from '../../.tools/node/node_modules/@actions/artifact/lib/internal/upload/path-and-artifact-name-validation.js'
import {getUploadZipSpecification} from '../../.tools/node/node_modules/@actions/artifact/lib/internal/upload/upload-zip-specification.js'

export {validateArtifactName, validateFilePath}

// Prints the error as the action does, if there is one.
export function isAccepted(name, folder) {
  try {
    if (isGhes()) throw new GHESNotSupportedError()
    validateArtifactName(name)
    getUploadZipSpecification(readdirSync(folder, {recursive: true}).map(file => join(folder, file)), folder)
    return true
  } catch (error) {
    console.log(`::error::${error.message.split('\n')[0]}`)
    return false
  }
}
